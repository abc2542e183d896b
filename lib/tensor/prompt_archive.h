// Prompts, and a feed's changes to them, through cereal.
#pragma once

#include "statecache/change.h"
#include "statecache/prompt.h"

namespace statecache {

template <class Archive>
void serialize(Archive& archive, MediaMark& mark) {
  archive(mark.position, mark.length, mark.digest);
}

template <class Archive>
void serialize(Archive& archive, Prompt& prompt) {
  archive(prompt.tokens, prompt.salt, prompt.marks);
}

template <class Archive>
void serialize(Archive& archive, Change& change) {
  archive(change.kind, change.part, change.id, change.parent, change.begin_token, change.end_token,
          change.token_ids, change.marks, change.note);
}

}  // namespace statecache
