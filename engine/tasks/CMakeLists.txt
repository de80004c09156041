file(GLOB methods CONFIGURE_DEPENDS detection/*.cpp segmentation/*.cpp)
traind_library(tasks SOURCES loss.cpp running_mean.cpp task.cpp ${methods}
  PUBLIC traind_collectives traind_data traind_models)

# Of the tasks that a job could have, the first is its default.
traind_records(traind_tasks task TaskDef .
  classify
  multilabel
  regress
  segment
  detect
  custom)
