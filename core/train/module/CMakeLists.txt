mbridge_library(module SOURCES device.cpp links.cpp network.cpp runner.cpp session.cpp USES mbridge_live)
