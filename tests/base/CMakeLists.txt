traind_test(base SOURCES text_test.cpp LIBRARIES traind_base)
