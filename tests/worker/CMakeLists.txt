find_package(PNG REQUIRED)

traind_test(worker SOURCES spec_test.cpp trainer_test.cpp LIBRARIES traind_worker PNG::PNG)
