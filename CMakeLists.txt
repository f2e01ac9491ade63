# For FetchContent and add_subdirectory. It gives the targets that find_package(lathe) does, and
# builds them with the Makefile, which is the only list of sources and flags.
cmake_minimum_required(VERSION 3.16)
project(lathe LANGUAGES C)

set(LATHE_PLUGINS "" CACHE STRING "The plug-ins to build beside the library: cuda, mlx")
find_program(LATHE_MAKE NAMES gmake make)
if(NOT LATHE_MAKE)
  message(FATAL_ERROR "lathe is built with GNU make, which was not found")
endif()

# make cannot take a path with spaces, and a relative one leaves out those of the folders above.
get_filename_component(source "${PROJECT_SOURCE_DIR}" REALPATH)
get_filename_component(build "${PROJECT_BINARY_DIR}" REALPATH)
string(APPEND build /build)
file(RELATIVE_PATH relative_build "${source}" "${build}")
if(relative_build MATCHES " ")
  message(FATAL_ERROR "lathe cannot be built in \"${relative_build}\": that path has a space")
endif()

set(make ${CMAKE_COMMAND} -E env --unset=MAKEFLAGS --unset=MAKELEVEL
  ${LATHE_MAKE} --silent -C "${source}" "BUILD=${relative_build}" "CC=${CMAKE_C_COMPILER}"
  COMMAND_PACKAGES=)
function(lathe_read_variable name)
  execute_process(COMMAND ${make} print-${name} OUTPUT_VARIABLE value)
  separate_arguments(value UNIX_COMMAND "${value}")
  set(${name} "${value}" PARENT_SCOPE)
endfunction()

lathe_read_variable(CORE_PACKAGES)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LATHE_DEPENDENCIES REQUIRED ${CORE_PACKAGES})
lathe_read_variable(CORE_LIBS)
lathe_read_variable(LIBRARY_FILE)

# With no build type, the library is still optimised.
string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
set(flags "${CMAKE_C_FLAGS_${type}}")
if(NOT type)
  set(flags -O2)
endif()
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
add_custom_target(lathe_build ALL
  COMMAND ${make} -j${cores} "CFLAGS=${CMAKE_C_FLAGS} ${flags}"
    ${relative_build}/${LIBRARY_FILE} ${relative_build}/public/liblathe.a ${LATHE_PLUGINS}
  BYPRODUCTS "${build}/${LIBRARY_FILE}" "${build}/public/liblathe.a"
  VERBATIM)

add_library(lathe::lathe SHARED IMPORTED GLOBAL)
set_target_properties(lathe::lathe PROPERTIES IMPORTED_LOCATION "${build}/${LIBRARY_FILE}")
add_library(lathe::static STATIC IMPORTED GLOBAL)
set_target_properties(lathe::static PROPERTIES
  IMPORTED_LOCATION "${build}/public/liblathe.a"
  INTERFACE_LINK_LIBRARIES "${CORE_LIBS}")
foreach(target lathe::lathe lathe::static)
  set_target_properties(${target} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${source}/include")
  add_dependencies(${target} lathe_build)
endforeach()
