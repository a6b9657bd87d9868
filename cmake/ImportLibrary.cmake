# Finds lib<name>, which has no package file, as troupe::imported_<name>. The installed package
# calls this too, so that it holds no path from the machine that built it.
function(troupe_import_library variable name)
  find_library(${variable}_LIBRARY ${name} ${ARGN})
  if(${variable}_LIBRARY AND NOT TARGET troupe::imported_${name})
    add_library(troupe::imported_${name} UNKNOWN IMPORTED)
    set_target_properties(troupe::imported_${name} PROPERTIES IMPORTED_LOCATION "${${variable}_LIBRARY}")
  endif()
endfunction()
