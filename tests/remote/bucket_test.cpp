// What lib/remote/s3 does without a server. The fleet suite has one.
#include <gmock/gmock.h>

#include "remote/s3/breaker.h"
#include "remote/s3/credential_answer.h"
#include "remote/s3/credential_source.h"
#include "remote/s3/location.h"
#include "remote/s3/signature.h"
#include "remote/s3/subprocess.h"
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
  EXPECT_EQ(std::get<s3::Credentials>(must(s3::find_credential_source(settings, "us-east-1"))).secret_key,
            "secret");
  write_file(settings.credentials_file, lines + ";");
  EXPECT_TRUE(fails(s3::find_credential_source(settings, "us-east-1"), ErrorCode::InvalidArgument,
                    "ends with a separator"));
}

TEST(Credentials, OnlyACommandKeepsItsQuotesAndComment) {
  const TempDir dir;
  const s3::Settings settings{.credentials_file = dir.path("credentials")};
  write_file(settings.credentials_file,
             "[default]\naws_access_key_id = \"id\"  # ours\naws_secret_access_key = 'a#b'\t; old\n");
  EXPECT_EQ(std::get<s3::Credentials>(must(s3::find_credential_source(settings, "us-east-1"))),
            (s3::Credentials{"id", "a#b"}));
  write_file(settings.credentials_file, "[default]\ncredential_process = \"a b\" \"c #d\"\n");
  EXPECT_EQ(std::get<s3::CredentialProcess>(must(s3::find_credential_source(settings, "us-east-1"))).command,
            R"("a b" "c #d")");
}

TEST(Credentials, AnExpiryMayHaveAFractionAndAZone) {
  for (const char* text : {"2001-09-09T01:46:40Z", "2001-09-09T01:46:40.123456Z", "2001-09-09 01:46:40",
                           "2001-09-09T03:46:40+02:00", "2001-09-08T20:16:40.5-0530"}) {
    EXPECT_EQ(s3::parse_expiry(text), std::chrono::sys_seconds(1'000'000'000s)) << text;
  }
  for (const char* text : {"", "soon", "1000000000", "2001-09-09", "2001-09-09T01:46:40Zulu"}) {
    EXPECT_EQ(s3::parse_expiry(text), std::nullopt) << text;
  }
}

// These only compare text, and open no socket.
TEST(Address, OnlyLocalAgentsMayGoWithoutTls) {
  for (const char* host :
       {"localhost", "127.9.9.9", "[::1]", "169.254.170.2", "169.254.170.23", "[fd00:ec2:0::23]"}) {
    EXPECT_TRUE(s3::is_container_host(host)) << host;
  }
  for (const char* host : {"169.254.170.3", "[fd00:ec2::24]", "192.0.2.1", "127.0.0.1.invalid",
                           "localhost.invalid", "[2001:db8::1]", "cafe", ""}) {
    EXPECT_FALSE(s3::is_container_host(host)) << host;
  }
  EXPECT_EQ(s3::host_of("http://[::1]:80"), "[::1]");
  EXPECT_EQ(s3::authority_of("https://a.invalid:443"), "a.invalid");
  EXPECT_EQ(s3::authority_of("https://a.invalid:80"), "a.invalid:80");
  EXPECT_FALSE(s3::parse_http_url("http://127.0.0.1@a.invalid/"));
}

// The example of a GET in S3's API reference, with its made-up keys.
TEST(Signature, AgreesWithTheExampleOfAws) {
  s3::Request request{.target = "/test.txt", .headers = {"Range: bytes=0-9"}};
  s3::sign(request,
           {"examplebucket.s3.amazonaws.com", "us-east-1",
            "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855", 1'369'353'600},
           {"AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"});
  EXPECT_THAT(
      request.headers.back(),
      testing::EndsWith("Signature=f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41"));
}

TEST(Subprocess, EndsAtItsLimits) {
  const std::atomic<bool> stopping = false;
  const auto run = [&](const std::string& command, std::chrono::seconds timeout = 30s) {
    return s3::output_of(command, 100'000, timeout, stopping);
  };
  EXPECT_EQ(must(run("head -c 100000 /dev/zero; cat; echo unseen >&2")).size(), 100'000);
  EXPECT_TRUE(fails(run("yes"), ErrorCode::Unavailable, "more than the limit"));
  EXPECT_TRUE(fails(run("sleep 60", 1s), ErrorCode::Unavailable, "within 1 s"));
  EXPECT_TRUE(fails(run("kill -TERM $$"), ErrorCode::Unavailable, "signal 15"));
  EXPECT_TRUE(fails(run("/no/such/program"), ErrorCode::Unavailable, "wasn't found"));
}

}  // namespace
}  // namespace statecache::test
