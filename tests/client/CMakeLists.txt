traind_test(client SOURCES client_test.cpp trainctl_test.cpp LIBRARIES traind_trainctl)
