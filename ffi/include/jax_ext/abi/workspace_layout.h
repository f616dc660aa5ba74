// What follows the barriers in a team's workspace. Part of the stored format.
#pragma once

#include "team_layout.h"

namespace jax_ext::detail {

constexpr int kMailboxBlocks = 32;
constexpr int kInboxPackets = 2048;

struct alignas(16) Packet {
  unsigned long long low, high;
};

// What one block receives from its twin on one rank. The last slot is for the call's header.
struct alignas(128) Inbox {
  Packet slots[kInboxPackets + 1];
  unsigned char zero_halves[kInboxPackets + 1];
};

// Followed by Inbox[kMailboxBlocks][2][ranks].
struct alignas(128) MailboxCounters {
  unsigned uses[kMailboxBlocks];
};

constexpr unsigned long long MailboxBytes(int ranks) {
  return sizeof(MailboxCounters) + sizeof(Inbox) * kMailboxBlocks * 2 * ranks;
}

constexpr int kProgressSlots = 256;

// Follows the inboxes. It is all zeros between kernels.
struct alignas(128) ProgressCounters {
  unsigned counts[kProgressSlots][8];  // One for each sender.
  unsigned finished_blocks;
  unsigned finished_senders[kProgressSlots][8];  // This rank's own, for each receiver.
};

// A kernel with receive buffers has a workspace apart: this, and then the two buffers.
struct alignas(128) ReceiveState {
  unsigned parity, finished_blocks;
  unsigned long long flags[2][kMaxTeamBlocks][kMaxRanks];
};

}  // namespace jax_ext::detail
