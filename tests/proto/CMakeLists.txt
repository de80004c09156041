traind_test(proto SOURCES job_file_test.cpp json_test.cpp LIBRARIES traind_proto)
