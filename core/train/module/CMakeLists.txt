mbridge_library(module SOURCES device.cpp links.cpp network.cpp runner.cpp USES mbridge_live)
