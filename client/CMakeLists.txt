traind_library(client SOURCES client.cpp private_daemon.cpp state_directory.cpp tls.cpp PUBLIC traind_proto)

traind_library(trainctl
  SOURCES trainctl/bulk_commands.cpp trainctl/commands.cpp trainctl/connection.cpp trainctl/inputs.cpp
          trainctl/interrupt.cpp trainctl/job_source.cpp trainctl/model_commands.cpp trainctl/output_file.cpp
          trainctl/plan_view.cpp trainctl/profile_view.cpp trainctl/progress.cpp trainctl/terminal.cpp
          trainctl/views.cpp
  PUBLIC traind_client
  PRIVATE Threads::Threads)

add_executable(trainctl trainctl/main.cpp)
target_link_libraries(trainctl PRIVATE traind_trainctl CLI11::CLI11)
# CLI11 is slow to optimise, and a command spends its time waiting.
target_compile_options(trainctl PRIVATE -O1)
target_compile_options(traind_trainctl PRIVATE -O1)
