find_package(PNG REQUIRED)

traind_test(masks SOURCES masks_test.cpp LIBRARIES traind_tasks PNG::PNG)
