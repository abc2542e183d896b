// The table of settings.
#include <array>

#include <fmt/ranges.h>
#include <charconv>

#include "daemon/config/config.h"
#include "daemon/config/disks.h"
#include "manifest/enum_names.h"
#include "protocol/address.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon {
namespace {

using namespace std::chrono_literals;
using Text = std::string_view;
using enum Setting::Change;

constexpr auto kLevelWords = model::words("debug", "info", "warning", "error");
constexpr auto kPolicyWords = model::words("default", "lru");
constexpr auto kSwitchWords = model::words("false", "true", "off", "on", "no", "yes", "0", "1");
constexpr auto kAddressingWords = model::words("path", "virtual");
// Each has two names, and the last two are the values of the header.
constexpr auto kEncryptionWords = model::words("off", "sse-s3", "sse-kms", "none", "aes256", "aws:kms");
constexpr auto kFormatWords = model::words("text", "json");

Status parse_socket(Text text, std::string& target) {
  SC_TRY(protocol::check_socket_path(text));
  target = text;
  return {};
}

Status parse_address(Text text, std::string& target) {
  if (!is_off(text)) {
    SC_TRY(protocol::parse_tcp_address(text));
  }
  target = is_off(text) ? "" : text;
  return {};
}

std::string or_off(const std::string& text) {
  return text.empty() ? "off" : text;
}

Status parse_file(Text text, std::string& target) {
  target = is_off(text) ? "" : text;
  return text.find('\0') != Text::npos ? util::invalid("expected a path") : Status();
}

Status parse_switch(Text text, bool& target) {
  SC_ASSIGN(const size_t word, model::find_word("value", text, kSwitchWords));
  target = word % 2 == 1;
  return {};
}

Status parse_size(Text text, uint64_t minimum, uint64_t& target) {
  SC_ASSIGN(target, util::parse_size(text));
  return target >= minimum ? Status() : util::invalid("expected at least {}", util::exact_size(minimum));
}

Status parse_time(Text text, std::chrono::milliseconds minimum, std::chrono::milliseconds maximum,
                  std::chrono::milliseconds& target) {
  SC_ASSIGN(target, util::parse_duration(text));
  if (target < minimum || target > maximum) {
    return util::invalid("expected a duration from {} to {}", util::exact_duration(minimum),
                         util::exact_duration(maximum));
  }
  return {};
}

Status parse_time_or_never(Text text, std::chrono::milliseconds& target) {
  SC_ASSIGN(target, is_off(text) ? 0ms : util::parse_duration(text));
  return {};
}

std::string time_or_never(std::chrono::milliseconds time) {
  return time == 0ms ? "never" : util::exact_duration(time);
}

Status parse_mode(Text text, Config& config) {
  const auto parsed = std::from_chars(text.begin(), text.end(), config.socket_mode, 8);
  if (parsed.ec != std::errc() || parsed.ptr != text.end() || config.socket_mode > 0777 ||
      (config.socket_mode & 0600) != 0600) {
    return util::invalid("expected octal permissions that let the owner read and write, such as 0660");
  }
  return {};
}

Status parse_share(Text text, Config& config) {
  const bool is_percent = text.ends_with('%');
  text.remove_suffix(is_percent ? 1 : 0);
  double share = -1;
  const auto parsed = std::from_chars(text.begin(), text.end(), share);
  share /= is_percent ? 100 : 1;
  if (parsed.ptr != text.end() || !(share >= 0 && share <= 0.9)) {
    return util::invalid("expected a share from 0 to 0.9, or from 0% to 90%");
  }
  config.store.max_pinned_share = share;
  return {};
}

Status parse_optional(Text text, Result<std::string> (*parse)(Text), std::string& target) {
  SC_ASSIGN(target, is_off(text) || util::to_lower(text) == "auto" ? std::string() : parse(text));
  return {};
}

std::string or_auto(const std::string& text) {
  return text.empty() ? "auto" : text;
}

const Setting kSettings[] = {
    {"data_dir", "DIR", "The store's directory; repeat it for each further disk", AtStart, parse_data_dirs,
     [](const Config& config) { return fmt::to_string(fmt::join(config.directories.disks, "\n")); }},
    {"socket", "PATH", "The Unix socket for engines", AtStart,
     [](Text text, Config& config) { return parse_socket(text, config.socket); },
     [](const Config& config) { return config.socket; }},
    {"socket_mode", "MODE", "The permissions of --socket", AtStart, parse_mode,
     [](const Config& config) { return fmt::format("{:04o}", config.socket_mode); }},
    {"socket_group", "GROUP", "The group that owns --socket, by name or number", AtStart,
     [](Text text, Config& config) -> Status {
       config.socket_group = text;
       return {};
     },
     [](const Config& config) { return config.socket_group; }},
    {"admin_socket", "PATH", "The Unix socket for operators", AtStart,
     [](Text text, Config& config) { return parse_socket(text, config.admin_socket); },
     [](const Config& config) { return config.admin_socket; }},
    {"listen", "HOST:PORT", "Also serve engines over TCP", AtStart,
     [](Text text, Config& config) { return parse_address(text, config.listen); },
     [](const Config& config) { return or_off(config.listen); }},
    {"tls_certificate", "FILE", "Serve TCP over TLS, with this PEM certificate chain", AtStart,
     [](Text text, Config& config) { return parse_file(text, config.tls_certificate); },
     [](const Config& config) { return or_off(config.tls_certificate); }},
    {"tls_key", "FILE", "The PEM private key of --tls-certificate", AtStart,
     [](Text text, Config& config) { return parse_file(text, config.tls_key); },
     [](const Config& config) { return or_off(config.tls_key); }},
    {"tls_client_ca", "FILE", "Require client certificates from these PEM authorities", AtStart,
     [](Text text, Config& config) { return parse_file(text, config.tls_client_ca); },
     [](const Config& config) { return or_off(config.tls_client_ca); }},
    {"allow_insecure_listen", "BOOL", "Allow TCP without authentication, or a network address without TLS",
     AtStart, [](Text text, Config& config) { return parse_switch(text, config.allow_insecure_listen); },
     [](const Config& config) { return std::string(config.allow_insecure_listen ? "true" : "false"); }},
    {"metrics_listen", "HOST:PORT", "Serve /metrics, /healthz and /readyz over HTTP", AtStart,
     [](Text text, Config& config) { return parse_address(text, config.metrics_listen); },
     [](const Config& config) { return or_off(config.metrics_listen); }},
    {"capacity", "SIZE", "The store's maximum size on each disk, such as 500G or 90%", WhileRunning,
     parse_capacities,
     [](const Config& config) {
       std::string text;
       for (const Capacity& capacity : config.capacities) {
         text += (text.empty() ? "" : ", ") + to_string(capacity);
       }
       return text;
     }},
    {"memory_capacity", "SIZE", "The memory tier's size; only state worth keeping is then written to disk",
     AtStart,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.memory_capacity, is_off(text) || text == "0" ? Capacity() : parse_capacity(text));
       return {};
     },
     [](const Config& config) {
       const Capacity& capacity = config.memory_capacity;
       return capacity.bytes == 0 && capacity.percent == 0 ? "off" : to_string(capacity);
     }},
    {"memory_dir", "DIR", "A tmpfs directory for the memory tier", AtStart,
     [](Text text, Config& config) -> Status {
       config.directories.memory = text;
       return text.empty() || text.find('\0') != Text::npos ? util::invalid("expected a path") : Status();
     },
     [](const Config& config) { return config.directories.memory; }},
    {"memory_save_time", "DURATION", "The time allowed at shutdown for saving the memory tier to disk",
     WhileRunning,
     [](Text text, Config& config) { return parse_time(text, 0ms, 1h, config.store.memory_save_time); },
     [](const Config& config) { return util::exact_duration(config.store.memory_save_time); }},
    {"disk_write_budget", "SIZE", "The maximum bytes written per day, over all disks", WhileRunning,
     [](Text text, Config& config) {
       config.store.daily_write_bytes = 0;
       return is_off(text) ? Status()
                           : parse_size(text, store::kMinCapacityBytes, config.store.daily_write_bytes);
     },
     [](const Config& config) {
       return config.store.daily_write_bytes == 0 ? "off" : util::exact_size(config.store.daily_write_bytes);
     }},
    {"packing", "SWITCH", "Store exact bf16 in three quarters of the space, bit for bit", WhileRunning,
     [](Text text, Config& config) { return parse_switch(text, config.store.packs); },
     [](const Config& config) { return std::string(config.store.packs ? "on" : "off"); }},
    {"min_free", "SIZE", "Free space to leave on each disk; auto is 5%, at most 1 GiB", WhileRunning,
     [](Text text, Config& config) -> Status {
       config.store.min_free_bytes.reset();
       return util::to_lower(text) == "auto" ? Status()
                                             : parse_size(text, 0, config.store.min_free_bytes.emplace());
     },
     [](const Config& config) {
       return config.store.min_free_bytes ? util::exact_size(*config.store.min_free_bytes) : "auto";
     }},
    {"extent_size", "SIZE", "The maximum size of one file of blocks; auto derives it from the capacity",
     WhileRunning,
     [](Text text, Config& config) -> Status {
       config.store.extent_bytes.reset();
       if (util::to_lower(text) == "auto") {
         return {};
       }
       SC_TRY(parse_size(text, 0, config.store.extent_bytes.emplace()));
       if (*config.store.extent_bytes > store::kMaxExtentBytes) {
         return util::invalid("expected at most {}", util::exact_size(store::kMaxExtentBytes));
       }
       return {};
     },
     [](const Config& config) {
       return config.store.extent_bytes ? util::exact_size(*config.store.extent_bytes) : "auto";
     }},
    {"eviction", "POLICY", "The eviction policy: default, which learns what is reused, or lru", WhileRunning,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(const size_t policy, model::find_word("policy", text, kPolicyWords));
       config.store.eviction = static_cast<eviction::Policy>(policy);
       return {};
     },
     [](const Config& config) { return std::string(model::word_for(config.store.eviction, kPolicyWords)); }},
    {"trace_file", "FILE", "Record each lookup in this file, as a line of keyed hashes", WhileRunning,
     [](Text text, Config& config) { return parse_file(text, config.trace_file); },
     [](const Config& config) { return or_off(config.trace_file); }},
    {"time_to_live", "DURATION", "Remove what nobody has used for this long", WhileRunning,
     [](Text text, Config& config) { return parse_time_or_never(text, config.store.time_to_live); },
     [](const Config& config) { return time_or_never(config.store.time_to_live); }},
    {"max_pinned_share", "SHARE", "The share of the capacity that pins may hold", WhileRunning, parse_share,
     [](const Config& config) { return fmt::format("{}", config.store.max_pinned_share); }},
    {"sync_interval", "DURATION", "How often puts are synced to the disk", WhileRunning,
     [](Text text, Config& config) { return parse_time(text, 10ms, 1h, config.store.sync_interval); },
     [](const Config& config) { return util::exact_duration(config.store.sync_interval); }},
    {"scrub_interval", "DURATION", "Check every file's checksums once in this time", WhileRunning,
     [](Text text, Config& config) { return parse_time_or_never(text, config.store.scrub_interval); },
     [](const Config& config) { return time_or_never(config.store.scrub_interval); }},
    {"scrub_rate", "SIZE", "The maximum bytes per second that scrubbing reads", WhileRunning,
     [](Text text, Config& config) { return parse_size(text, 4096, config.store.scrub_rate_bytes); },
     [](const Config& config) { return util::exact_size(config.store.scrub_rate_bytes); }},
    {"s3_url", "URL", "Share state with other daemons through s3://BUCKET/PREFIX", AtStart,
     [](Text text, Config& config) { return parse_optional(text, s3::parse_url, config.tier.bucket.url); },
     [](const Config& config) { return or_off(config.tier.bucket.url); }},
    {"s3_endpoint", "URL", "The bucket's server; auto is AWS_ENDPOINT_URL, or AWS's config file", AtStart,
     [](Text text, Config& config) {
       return parse_optional(text, s3::parse_endpoint, config.tier.bucket.endpoint);
     },
     [](const Config& config) { return or_auto(config.tier.bucket.endpoint); }},
    {"s3_region", "NAME", "The bucket's region; auto is AWS_REGION, AWS's config file, or us-east-1", AtStart,
     [](Text text, Config& config) {
       return parse_optional(text, s3::parse_region, config.tier.bucket.region);
     },
     [](const Config& config) { return or_auto(config.tier.bucket.region); }},
    {"s3_credentials_file", "FILE", "Read credentials from this AWS-format file instead of the usual sources",
     AtStart, [](Text text, Config& config) { return parse_file(text, config.tier.bucket.credentials_file); },
     [](const Config& config) { return or_off(config.tier.bucket.credentials_file); }},
    {"s3_instance_role", "BOOL", "Without other credentials, ask EC2's metadata service", AtStart,
     [](Text text, Config& config) { return parse_switch(text, config.tier.bucket.uses_instance_role); },
     [](const Config& config) {
       return std::string(config.tier.bucket.uses_instance_role ? "true" : "false");
     }},
    {"s3_read_only", "BOOL", "Fetch from the bucket, and never write to it", AtStart,
     [](Text text, Config& config) { return parse_switch(text, config.tier.bucket.is_read_only); },
     [](const Config& config) { return std::string(config.tier.bucket.is_read_only ? "true" : "false"); }},
    {"s3_addressing", "STYLE", "path for HOST/BUCKET, or virtual for BUCKET.HOST", AtStart,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(const size_t style, model::find_word("style", text, kAddressingWords));
       config.tier.bucket.addressing = static_cast<s3::Addressing>(style);
       return {};
     },
     [](const Config& config) {
       return std::string(model::word_for(config.tier.bucket.addressing, kAddressingWords));
     }},
    {"s3_proxy", "URL", "An HTTP proxy for the bucket; environment is HTTPS_PROXY and the like", AtStart,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.tier.bucket.proxy, is_off(text) ? std::string() : s3::parse_proxy(text));
       return {};
     },
     [](const Config& config) { return or_off(config.tier.bucket.proxy); }},
    {"s3_encryption", "KIND", "Ask the server to encrypt what is uploaded: sse-s3 or sse-kms", AtStart,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(const size_t kind, model::find_word("kind", is_off(text) ? "off" : text, kEncryptionWords));
       config.tier.bucket.encryption = static_cast<s3::Encryption>(kind % 3);
       return {};
     },
     [](const Config& config) {
       return std::string(model::word_for(config.tier.bucket.encryption, kEncryptionWords));
     }},
    {"s3_kms_key", "KEY", "The key for sse-kms, by id, alias or ARN; auto is the server's", AtStart,
     [](Text text, Config& config) {
       return parse_optional(text, s3::parse_kms_key, config.tier.bucket.kms_key);
     },
     [](const Config& config) { return or_auto(config.tier.bucket.kms_key); }},
    {"s3_poll_interval", "DURATION", "How often to check the bucket for other daemons' clears", AtStart,
     [](Text text, Config& config) { return parse_time(text, 100ms, 1h, config.tier.poll_interval); },
     [](const Config& config) { return util::exact_duration(config.tier.poll_interval); }},
    {"s3_lookup_timeout", "DURATION", "The maximum time that a lookup waits for the bucket", WhileRunning,
     [](Text text, Config& config) { return parse_time(text, 1ms, 10min, config.tier.lookup_timeout); },
     [](const Config& config) { return util::exact_duration(config.tier.lookup_timeout); }},
    {"s3_min_tokens", "N", "Ask the bucket when a local hit is this many tokens short", WhileRunning,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.tier.min_tokens, util::parse_count(text, 1, UINT32_MAX));
       return {};
     },
     [](const Config& config) { return std::to_string(config.tier.min_tokens); }},
    {"directory", "URL", "The Valkey server through which daemons find each other", AtStart,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.tier.peers.directory,
                 is_off(text) ? peers::DirectoryUrl() : peers::DirectoryUrl::parse(text));
       return {};
     },
     [](const Config& config) {
       return config.tier.peers.is_on() ? config.tier.peers.directory.to_string() : "off";
     }},
    {"directory_secret_file", "FILE", "A secret that all daemons of the fleet share", AtStart,
     [](Text text, Config& config) { return parse_file(text, config.tier.peers.secret_file); },
     [](const Config& config) { return or_off(config.tier.peers.secret_file); }},
    {"directory_ca", "FILE", "The authority of the directory's certificate, in place of the system's",
     AtStart, [](Text text, Config& config) { return parse_file(text, config.tier.peers.directory_ca); },
     [](const Config& config) { return or_off(config.tier.peers.directory_ca); }},
    {"peer_networks", "NETWORKS", "Contact peers only within these networks, such as 10.0.0.0/8", AtStart,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.tier.peers.networks, peers::Networks::parse(is_off(text) ? "" : text));
       return {};
     },
     [](const Config& config) { return or_off(config.tier.peers.networks.to_string()); }},
    {"peer_address", "HOST:PORT", "Where peers reach this daemon; auto is where it listens", AtStart,
     [](Text text, Config& config) {
       return parse_address(util::to_lower(text) == "auto" ? "" : text, config.tier.peers.address);
     },
     [](const Config& config) { return or_auto(config.tier.peers.address); }},
    {"peer_ca", "FILE", "The authority of the peers' certificates", AtStart,
     [](Text text, Config& config) { return parse_file(text, config.tier.peers.ca); },
     [](const Config& config) { return or_off(config.tier.peers.ca); }},
    {"peer_tls_name", "NAME", "The name in the peers' certificates; auto is each one's address", AtStart,
     [](Text text, Config& config) {
       return parse_optional(
           text,
           [](Text name) -> Result<std::string> {
             SC_TRY(model::validate_name(name));
             return std::string(name);
           },
           config.tier.peers.tls_name);
     },
     [](const Config& config) { return or_auto(config.tier.peers.tls_name); }},
    {"peer_token_file", "FILE", "The token that this daemon shows to its peers", AtStart,
     [](Text text, Config& config) { return parse_file(text, config.tier.peers.token_file); },
     [](const Config& config) { return or_off(config.tier.peers.token_file); }},
    {"peer_lookup_timeout", "DURATION", "The maximum time that a lookup waits for peers", WhileRunning,
     [](Text text, Config& config) { return parse_time(text, 1ms, 10min, config.tier.peers.lookup_timeout); },
     [](const Config& config) { return util::exact_duration(config.tier.peers.lookup_timeout); }},
    {"peer_min_tokens", "N", "Ask peers when a local hit is this many tokens short", WhileRunning,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.tier.peers.min_tokens, util::parse_count(text, 1, UINT32_MAX));
       return {};
     },
     [](const Config& config) { return std::to_string(config.tier.peers.min_tokens); }},
    {"max_peer_reads", "N", "The maximum number of hits that peers may read from this daemon at once",
     WhileRunning,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.tier.peers.max_exports, util::parse_count(text, 1, 256));
       return {};
     },
     [](const Config& config) { return std::to_string(config.tier.peers.max_exports); }},
    {"max_connections", "N", "The maximum number of connections from engines", WhileRunning,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.max_connections, util::parse_count(text, 1, 65536));
       return {};
     },
     [](const Config& config) { return std::to_string(config.max_connections); }},
    {"stall_timeout", "DURATION", "Close a connection that stalls this long in a call or a put", WhileRunning,
     [](Text text, Config& config) { return parse_time(text, 100ms, 1h, config.stall_timeout); },
     [](const Config& config) { return util::exact_duration(config.stall_timeout); }},
    {"threads", "N", "Threads that quantize and write; auto is one per core", AtStart,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(config.threads,
                 util::to_lower(text) == "auto" ? uint64_t{0} : util::parse_count(text, 1, 256));
       return {};
     },
     [](const Config& config) { return config.threads == 0 ? "auto" : std::to_string(config.threads); }},
    {"log_level", "LEVEL", "debug, info, warning or error", WhileRunning,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(const size_t level,
                 model::find_word("level", util::to_lower(text) == "warn" ? "warning" : text, kLevelWords));
       config.log_level = static_cast<log::Level>(level);
       return {};
     },
     [](const Config& config) { return std::string(model::word_for(config.log_level, kLevelWords)); }},
    {"log_format", "FORMAT", "text or json", WhileRunning,
     [](Text text, Config& config) -> Status {
       SC_ASSIGN(const size_t format, model::find_word("format", text, kFormatWords));
       config.log_json = format == 1;
       return {};
     },
     [](const Config& config) { return std::string(model::word_for(config.log_json, kFormatWords)); }},
};

}  // namespace

bool is_off(std::string_view text) {
  const std::string word = util::to_lower(text);
  return word.empty() || word == "off" || word == "never" || word == "none" || word == "false";
}

std::span<const Setting> settings() {
  return kSettings;
}

}  // namespace statecache::daemon
