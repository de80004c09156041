traind_library(client SOURCES client.cpp private_daemon.cpp state_directory.cpp PUBLIC traind_proto)

traind_library(trainctl
  SOURCES trainctl/commands.cpp trainctl/connection.cpp trainctl/interrupt.cpp trainctl/job_source.cpp
          trainctl/output_file.cpp trainctl/progress.cpp trainctl/terminal.cpp trainctl/views.cpp
  PUBLIC traind_client
  PRIVATE Threads::Threads)

add_executable(trainctl trainctl/main.cpp)
target_link_libraries(trainctl PRIVATE traind_trainctl CLI11::CLI11)
target_compile_options(trainctl PRIVATE -O1)  # CLI11 is slow to optimise, and runs once.
