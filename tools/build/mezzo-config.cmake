# find_package(mezzo), then target_link_libraries(program mezzo::mezzo).
get_filename_component(_mezzo_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET mezzo::mezzo)
  add_library(mezzo::mezzo SHARED IMPORTED)
  set_target_properties(mezzo::mezzo PROPERTIES
    IMPORTED_LOCATION "${_mezzo_prefix}/lib/@SONAME@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_mezzo_prefix}/include"
    INTERFACE_LINK_OPTIONS "LINKER:-rpath,${_mezzo_prefix}/lib/mezzo/runtime"
    INTERFACE_COMPILE_FEATURES cxx_std_20)
endif()
