cmake_minimum_required(VERSION 3.18...3.31)
project(leadline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE src/leadline/native)
file(GLOB BINDINGS CONFIGURE_DEPENDS ${NATIVE}/bindings/*.cpp)
nanobind_add_module(_core NOMINSIZE ${BINDINGS})
target_include_directories(_core PRIVATE ${NATIVE})
target_link_libraries(_core PRIVATE Threads::Threads)
target_include_directories(_core SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})

# With contraction off, every instruction set rounds alike. Ignoring floating-point traps lets clamps
# vectorise and, unlike fast-math, leaves NaN and the order of sums alone. These come after any CXXFLAGS, and win.
target_compile_options(_core PRIVATE -O3 -Wall -Wextra -fno-fast-math -ffp-contract=off -fno-trapping-math)

option(LEADLINE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(LEADLINE_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_core PRIVATE ${SANITIZERS} -O1 -g -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  target_link_options(_core PRIVATE ${SANITIZERS})
endif()

install(TARGETS _core LIBRARY DESTINATION leadline/native)
