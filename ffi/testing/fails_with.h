#pragma once

#include <gtest/gtest.h>

// Unlike gMock's ThrowsMessage, this never calls `body` twice, which would hang a collective.
testing::AssertionResult FailsWith(std::string_view words, auto body) try {
  body();
  return testing::AssertionFailure() << "there was no error";
} catch (const std::exception& error) {
  return testing::AssertionResult(std::string_view(error.what()).find(words) != words.npos)
         << "the error was: " << error.what();
}
