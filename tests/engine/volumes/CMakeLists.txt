find_package(ZLIB REQUIRED)

traind_test(volumes SOURCES inference_test.cpp nifti_test.cpp volume_set_test.cpp LIBRARIES traind_tasks ZLIB::ZLIB)
