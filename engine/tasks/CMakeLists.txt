file(GLOB segmentation CONFIGURE_DEPENDS segmentation/*.cpp)
traind_library(tasks SOURCES loss.cpp running_mean.cpp task.cpp ${segmentation}
  PUBLIC traind_collectives traind_data traind_models)

# Of the tasks that a job could have, the first is its default.
traind_records(traind_tasks task TaskDef .
  classify
  multilabel
  regress
  segment)
