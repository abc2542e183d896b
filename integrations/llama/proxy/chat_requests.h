// The chat completion request that llama-server makes of one in another API. Only that kind can be given to
// /apply-template. Pure functions.
#pragma once

#include "llama/proxy/json.h"

namespace statecache::proxy {

// Anthropic's /v1/messages. Older servers keep only the text of a tool's result.
Json chat_of_messages(const Json& body, bool is_for_older_server);
// OpenAI's /v1/responses.
Json chat_of_responses(const Json& body);

}  // namespace statecache::proxy
