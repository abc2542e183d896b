#pragma once

#include "util/files.h"

namespace statecache::store {

using util::disk_bytes_of, util::File, util::file_error, util::list_directory, util::make_directory,
    util::read_small_file, util::remove_file, util::replace_small_file, util::sync_directory;

}  // namespace statecache::store
