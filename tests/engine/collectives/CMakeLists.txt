traind_test(collectives
  SOURCES collectives_test.cpp
  LIBRARIES traind_collectives traind_training traind_cpu traind_emulator)
