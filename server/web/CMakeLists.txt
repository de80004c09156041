find_file(DYGRAPHS dygraph.min.js PATHS /usr/share/javascript/dygraphs REQUIRED)

traind_library(web SOURCES page.cpp report.cpp PUBLIC traind_proto)
file(GLOB files CONFIGURE_DEPENDS files/*)
traind_embed(traind_web ${files} ${DYGRAPHS})
