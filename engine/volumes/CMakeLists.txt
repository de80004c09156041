find_package(ZLIB REQUIRED)
# nifti_clib's own CMake files name programs that Debian does not ship with it.
find_library(NIFTI_LIBRARY nifti2 REQUIRED)
find_path(NIFTI_INCLUDE nifti2_io.h PATH_SUFFIXES nifti REQUIRED)

traind_library(volumes
  SOURCES cache.cpp cases.cpp labels.cpp nifti.cpp orientation.cpp patches.cpp prediction.cpp prepared_case.cpp
          preprocess.cpp reorienter.cpp resampler.cpp sliding_windows.cpp stored_case.cpp validation.cpp
          volume_file.cpp volume_set.cpp
  PUBLIC traind_data
  PRIVATE ${NIFTI_LIBRARY} ZLIB::ZLIB nlohmann_json::nlohmann_json PkgConfig::XXHASH)
target_include_directories(traind_volumes SYSTEM PRIVATE ${NIFTI_INCLUDE})
set_source_files_properties(nifti.cpp prepared_case.cpp resampler.cpp volume_file.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno")
