// Prompts through cereal.
#pragma once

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

}  // namespace statecache
