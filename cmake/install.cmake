# The programs look for each other in their own folder, and for the GPU modules in ../lib, so any prefix will do.
install(TARGETS traind traind-worker trainctl DESTINATION bin)
install(FILES deploy/traind.service DESTINATION lib/systemd/system)
install(DIRECTORY dashboards examples DESTINATION share/traind
  PATTERN __pycache__ EXCLUDE PATTERN build_dashboards.py EXCLUDE PATTERN *_test.yml EXCLUDE)
install(DIRECTORY proto/traind/v1 DESTINATION share/traind/proto/traind)
install(DIRECTORY docs DESTINATION share/doc/traind)
install(FILES README.md DESTINATION share/doc/traind)
# The web page holds a copy of dygraphs, whose licence asks for its notice.
install(FILES /usr/share/doc/libjs-dygraphs/copyright DESTINATION share/doc/traind RENAME copyright.dygraphs OPTIONAL)

# install_printed(PATH ARGUMENT...) installs what trainctl prints with these arguments.
function(install_printed path)
  set(printed ${PROJECT_BINARY_DIR}/printed/${path})
  cmake_path(GET path PARENT_PATH folder)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/printed/${folder})
  list(JOIN ARGN " " arguments)
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:trainctl>\" ${arguments} OUTPUT_FILE \"${printed}\"
                                COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${printed} DESTINATION ${folder})
endfunction()

install_printed(share/bash-completion/completions/trainctl completion bash)
install_printed(share/zsh/vendor-completions/_trainctl completion zsh)
install_printed(share/fish/vendor_completions.d/trainctl.fish completion fish)
install_printed(share/traind/job.schema.json schema)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The traind project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "service that trains neural networks within planned memory")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "A daemon that owns the devices and queues jobs, its workers, and trainctl.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_STRIP_FILES ON)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/package_dependencies.cmake)
set(CPACK_TRAIND_PROGRAMS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
include(CPack)
