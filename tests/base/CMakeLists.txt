traind_test(base SOURCES cgroup_test.cpp text_test.cpp LIBRARIES traind_base)
