mbridge_library(hub
  SOURCES cache.cpp client.cpp documents.cpp download.cpp hub.cpp inventory.cpp names.cpp open_file.cpp
          selection.cpp settings.cpp stand_ins.cpp workers.cpp
  USES mbridge_base
  PRIVATE nlohmann_json::nlohmann_json)

find_package(OpenSSL REQUIRED COMPONENTS Crypto)
mbridge_module(http SOURCES http/digest.cpp http/get.cpp USES CURL::libcurl OpenSSL::Crypto)
add_dependencies(mbridge_hub mbridge_http_module)
