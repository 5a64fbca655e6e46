# Joins the GPU kernels and the headers that they share with the CPU into one source, which is compiled to PTX or at run time.
# Usage: cmake -DSOURCES=src -DOUTPUT=FOLDER -P join_kernels.cmake. Writes FOLDER/kernels.cl.
cmake_minimum_required(VERSION 4.4)

function(append_file name)
    get_property(done GLOBAL PROPERTY joined_files)
    if(name IN_LIST done)
        return()
    endif()
    set_property(GLOBAL APPEND PROPERTY joined_files ${name})
    file(READ ${SOURCES}/${name} text)
    string(REGEX MATCHALL "#include \"[^\"]+" includes "${text}")
    foreach(include ${includes})
        string(SUBSTRING "${include}" 10 -1 included)
        append_file(${included})
    endforeach()
    string(REGEX REPLACE "#(include|pragma once)[^\n]*" "" text "${text}")
    set_property(GLOBAL APPEND_STRING PROPERTY joined_text "#line 1 \"${name}\"\n${text}")
endfunction()

append_file(gpu/kernels/target.h)
append_file(gpu/kernels/entries.h)
get_property(text GLOBAL PROPERTY joined_text)
file(WRITE ${OUTPUT}/kernels.cl "${text}")
