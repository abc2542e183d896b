# Turns the --help of the command `path` into records of five fields between tabs:
#   kind (about, usage, flag, positional, command or note), path, name, placeholder, text

function emit(kind, name, placeholder, text) {
  print kind "\t" path "\t" name "\t" placeholder "\t" text
}

function end_item(    words) {
  if (item != "") {
    split(item, words, " ")
    emit(words[1] ~ /^-/ ? "flag" : heading == "Positionals:" ? "positional" : "command", words[1], words[2], text)
  }
  item = ""
}

# The text of a long item starts on the next line.
/^   / && item != "" {
  sub(/^ +/, "")
  text = text (text == "" ? "" : " ") $0
  next
}
{ end_item() }
NR == 1 { emit("about", "", "", $0); next }
/^Usage: / { emit("usage", "", "", substr($0, 8)); next }
/^[A-Z][A-Za-z ]*:$/ { heading = $0; next }
/^$/ { heading = ""; next }
/^  [^ ]/ && heading != "" {
  item = substr($0, 3)
  gap = index(item, "  ")
  text = gap ? substr(item, gap) : ""
  item = gap ? substr(item, 1, gap - 1) : item
  sub(/^ +/, "", text)
  next
}
{ emit("note", "", "", $0) }
END { end_item() }
