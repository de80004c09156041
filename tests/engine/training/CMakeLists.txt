traind_test(training
  SOURCES assignment_test.cpp lora_test.cpp models_test.cpp recipes_test.cpp training_test.cpp
  LIBRARIES traind_training traind_cpu traind_reference)
