# Loads the records of parse.awk, for the END rule of a format.

{
  count++
  kind[count] = $1; path[count] = $2; name[count] = $3; placeholder[count] = $4; text[count] = $5
  if ($1 == "about") paths[++path_count] = $2
  # The long form of "-h,--help".
  long_name[count] = $3
  sub(/.*,/, "", long_name[count])
}

# The program's own flags go with every command.
function is_flag_of(i, command) {
  return kind[i] == "flag" && (path[i] == "" || (path[i] == command && long_name[i] != "--help"))
}

function takes_path(i) {
  return placeholder[i] ~ /^(FILE|DIR|PATH|ADDRESS|MANIFEST|MODEL)$/
}

function has_path_argument(command,    i) {
  for (i = 1; i <= count; i++) if (kind[i] == "positional" && path[i] == command && takes_path(i)) return 1
  return 0
}

function replace(string, from, to,    at, result) {
  while ((at = index(string, from)) > 0) {
    result = result substr(string, 1, at - 1) to
    string = substr(string, at + length(from))
  }
  return result string
}

function quoted(string) {
  return "'" replace(string, "'", "'\\''") "'"
}

# Every command, each between bars: "|put|manifest|manifest check|".
function all_paths(    p, result) {
  for (p = 2; p <= path_count; p++) result = result "|" paths[p]
  return result "|"
}
