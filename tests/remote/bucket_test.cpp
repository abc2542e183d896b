// What lib/remote/s3 does without a server. The fleet suite has one.
#include <gmock/gmock.h>

#include "remote/s3/breaker.h"
#include "remote/s3/location.h"
#include "remote/s3/transfer.h"
#include "remote/s3/xml.h"
#include "support/assertions.h"
#include "support/files.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;
using s3::Breaker;

TEST(Breaker, OpensAfterFailuresInARowAndLetsOneTrialThrough) {
  Breaker breaker("reading");
  const Breaker::Clock::time_point start = Breaker::Clock::now();
  const Error cause{ErrorCode::Unavailable, "no route"};
  for (uint32_t i = 1; i < Breaker::kFailuresToOpen; ++i) {
    breaker.fail(cause, start);
  }
  EXPECT_TRUE(breaker.admit(start));
  breaker.fail(cause, start);
  EXPECT_TRUE(fails(breaker.admit(start + 1ms), ErrorCode::Unavailable, "no route"));

  Breaker::Clock::time_point now = start;
  for (int trial = 0; trial < 10; ++trial) {
    now += Breaker::kLongestPause;
    EXPECT_TRUE(breaker.admit(now));
    EXPECT_FALSE(breaker.admit(now + 1ms));
    breaker.fail(cause, now);
  }
  EXPECT_FALSE(breaker.admit(now + Breaker::kLongestPause / 2 - 1ms));
  breaker.succeed();
  EXPECT_TRUE(breaker.admit(now));
  EXPECT_EQ(breaker.failure(), "");
}

TEST(Listing, GivesObjectsAndTheNextPage) {
  const s3::Page page = must(s3::parse_page(R"(<?xml version="1.0" encoding="UTF-8"?>
    <ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">
      <IsTruncated>true</IsTruncated><NextContinuationToken>a&amp;b=</NextContinuationToken>
      <Contents><Key>x/y</Key><LastModified>2001-09-09T01:46:40.000Z</LastModified><Size>12</Size>
        <Owner><Key>not this</Key></Owner></Contents>
    </ListBucketResult>)"));
  ASSERT_EQ(page.objects.size(), 1);
  EXPECT_EQ(page.objects[0].key, "x/y");
  EXPECT_EQ(page.objects[0].bytes, 12);
  EXPECT_EQ(page.objects[0].modified_s, 1'000'000'000);
  EXPECT_EQ(s3::encode(page.next, false), "a%26b%3D");
}

TEST(Listing, AnythingElseIsAnErrorAndNeverAnEmptyPage) {
  for (const char* xml : {"", "<html>It works</html>", "<ListBucketResult><Contents>",
                          "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
                          "<ListBucketResult><Contents><Size>-1</Size></Contents></ListBucketResult>"}) {
    EXPECT_TRUE(fails(s3::parse_page(xml), ErrorCode::Protocol)) << xml;
  }
}

TEST(Location, TakesUsualSpellingsAndRefusesWhatWouldLeaveThePrefix) {
  EXPECT_EQ(must(s3::parse_url(" S3://bucket/a/b// ")), "s3://bucket/a/b");
  EXPECT_EQ(must(s3::parse_endpoint("HTTP://[::1]:9000/")), "http://[::1]:9000");
  for (const char* url : {"s3://", "s3://bucket/../other", "s3://bucket/a?b", "https://bucket/a"}) {
    EXPECT_TRUE(fails(s3::parse_url(url), ErrorCode::InvalidArgument)) << url;
  }
  for (const char* endpoint : {"host:9000", "file:///etc", "http://me:secret@host", "http://host/path"}) {
    EXPECT_TRUE(fails(s3::parse_endpoint(endpoint), ErrorCode::InvalidArgument)) << endpoint;
  }
}

TEST(Credentials, ATrailingSeparatorIsNamed) {
  const TempDir dir;
  const s3::Settings settings{.credentials_file = dir.path("credentials")};
  const std::string lines = "[default]\naws_access_key_id = id\naws_secret_access_key = secret";
  write_file(settings.credentials_file, lines);
  EXPECT_EQ(must(s3::find_credentials(settings)).secret_key, "secret");
  write_file(settings.credentials_file, lines + ";");
  EXPECT_TRUE(fails(s3::find_credentials(settings), ErrorCode::InvalidArgument, "ends with a separator"));
}

}  // namespace
}  // namespace statecache::test
