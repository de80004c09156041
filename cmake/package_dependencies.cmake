# CPack runs this. Its own search for dependencies would include the GPU modules' libraries, and the package must install
# and run on a machine that has none of those.
set(folder ${CPACK_TRAIND_PROGRAMS}/../shlibdeps)
file(WRITE ${folder}/debian/control "")
execute_process(COMMAND dpkg-shlibdeps -O ../bin/traind ../bin/traind-worker ../bin/trainctl
  WORKING_DIRECTORY ${folder} OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "shlibs:Depends=" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${found}")
