#include "protocol/messages.h"

#include "tensor/prompt_archive.h"
#include "util/archive.h"

namespace statecache::protocol {

template <class Message>
std::string encode(const Message& message) {
  std::string output;
  if constexpr (requires { message.prompt; }) {
    // Growing would copy the tokens again, for the few bytes that follow them.
    output.reserve(message.prompt.tokens.size() * message.prompt.length() * sizeof(uint32_t) + 4096);
  }
  util::OutputArchive archive(output);
  archive(message);
  return output;
}

template <class Message>
Result<Message> decode(util::Bytes bytes) {
  return util::decode<Message>(bytes, ErrorCode::Protocol, Message::kName);
}

#define SC_INSTANTIATE(Message)                \
  template std::string encode(const Message&); \
  template Result<Message> decode(util::Bytes)

SC_INSTANTIATE(Failure);
SC_INSTANTIATE(Done);
SC_INSTANTIATE(Hello);
SC_INSTANTIATE(Welcome);
SC_INSTANTIATE(Lookup);
SC_INSTANTIATE(Found);
SC_INSTANTIATE(Attach);
SC_INSTANTIATE(Release);
SC_INSTANTIATE(Read);
SC_INSTANTIATE(ReadBatch);
SC_INSTANTIATE(ReportDamage);
SC_INSTANTIATE(BeginPut);
SC_INSTANTIATE(PutPlan);
SC_INSTANTIATE(Write);
SC_INSTANTIATE(Commit);
SC_INSTANTIATE(Committed);
SC_INSTANTIATE(Abort);
SC_INSTANTIATE(Admit);
SC_INSTANTIATE(Admitted);
SC_INSTANTIATE(LookupBlocks);
SC_INSTANTIATE(FoundBlocks);
SC_INSTANTIATE(GetBlocks);
SC_INSTANTIATE(GotBlocks);
SC_INSTANTIATE(ReleaseAll);
SC_INSTANTIATE(BeginBlocks);
SC_INSTANTIATE(BlockPlan);
SC_INSTANTIATE(WriteBlocks);
SC_INSTANTIATE(CommitBlocks);
SC_INSTANTIATE(CommittedBlocks);
SC_INSTANTIATE(ReadBlocks);
SC_INSTANTIATE(BlockReads);
SC_INSTANTIATE(OpenRing);
SC_INSTANTIATE(Ring);
SC_INSTANTIATE(WriteInRing);
SC_INSTANTIATE(ReadFeed);
SC_INSTANTIATE(Changes);
SC_INSTANTIATE(Hint);
SC_INSTANTIATE(Hinted);
SC_INSTANTIATE(OpenExport);
SC_INSTANTIATE(Export);
SC_INSTANTIATE(ReadExport);
SC_INSTANTIATE(ExportBatch);
SC_INSTANTIATE(CloseExport);
SC_INSTANTIATE(ReportOutcome);

}  // namespace statecache::protocol
