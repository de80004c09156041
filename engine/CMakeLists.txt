add_subdirectory(tensor)
add_subdirectory(data)
add_subdirectory(checkpoint)
