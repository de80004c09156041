traind_test(proto SOURCES job_file_test.cpp LIBRARIES traind_proto)
