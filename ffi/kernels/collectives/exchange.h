// What network_copy.cu is told. jax_ext/_ops/collectives/network.py writes it.
#pragma once

enum Kind { kGather, kAllToAll, kSized, kPermute };

struct Exchange {
  long long packets;  // Of a chunk.
  long long row_bytes;
  int kind;
};
