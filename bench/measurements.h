// The measurements. To add one, give it a file, and a line here and in main.cpp. Failures throw.
#pragma once

#include "bench/report.h"

namespace statecache::bench {

void measure_reads(Report& report);
void measure_puts(Report& report);
void measure_extents(Report& report);
void measure_lookups(Report& report);
void measure_latency(Report& report);
void measure_small_models(Report& report);
void measure_sharing(Report& report);
void measure_scale(Report& report);
void measure_codecs(Report& report);
void measure_restarts(Report& report);
void measure_memory(Report& report);
void measure_manifests(Report& report);

}  // namespace statecache::bench
