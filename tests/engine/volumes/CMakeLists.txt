find_package(ZLIB REQUIRED)

traind_test(volumes
  SOURCES inference_test.cpp nifti_test.cpp unet_rules_test.cpp volume_set_test.cpp
  LIBRARIES traind_tasks ZLIB::ZLIB)
traind_test(patches SOURCES augmentation_test.cpp fingerprint_test.cpp LIBRARIES traind_data ZLIB::ZLIB)
traind_test(scans SOURCES scan_file_test.cpp scan_set_test.cpp LIBRARIES traind_data ZLIB::ZLIB)
