// A program of its own, as a stopped cleaner does not start again.
#include "ffi/runtime/base/cleaner.h"

#include <gtest/gtest.h>

using namespace jax_ext;

TEST(Cleaner, NothingRunsAfterTheStop) {
  bool ran = false;
  cleaner::Stop();
  cleaner::Post([&] { ran = true; });
  EXPECT_TRUE(cleaner::Wait(Seconds(1)));
  EXPECT_FALSE(ran);
}
