# Completion for bash. It needs nothing of the bash-completion package.
END {
  print "_" program "() {"
  print "  local word command= flags= commands= with_path= with_text= has_files="
  print "  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}"
  print "  [[ $current == = ]] && current="
  print "  [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}"
  print "  for word in \"${COMP_WORDS[@]:1:COMP_CWORD - 1}\"; do"
  print "    word=${command:+$command }$word"
  print "    [[ " quoted(all_paths()) " == *\"|$word|\"* ]] && command=$word"
  print "  done"
  print "  case $command in"
  for (p = 1; p <= path_count; p++) {
    flags = commands = with_path = with_text = ""
    for (i = 1; i <= count; i++) {
      if (kind[i] == "command" && path[i] == paths[p]) commands = commands " " name[i]
      if (!is_flag_of(i, paths[p])) continue
      flags = flags " " long_name[i]
      if (takes_path(i)) with_path = with_path " " long_name[i]
      else if (placeholder[i] != "") with_text = with_text " " long_name[i]
    }
    print "    " quoted(paths[p]) ")"
    print "      flags=" quoted(flags) " commands=" quoted(commands)
    print "      with_path=" quoted(with_path) " with_text=" quoted(with_text) " has_files=" has_path_argument(paths[p]) " ;;"
  }
  print "  esac"
  print "  COMPREPLY=()"
  print "  if [[ \"$with_text \" == *\" $previous \"* ]]; then"
  print "    return"
  print "  elif [[ \"$with_path \" == *\" $previous \"* || ($has_files == 1 && $current != -*) ]]; then"
  print "    compopt -o filenames 2>/dev/null"
  print "    mapfile -t COMPREPLY < <(compgen -f -- \"$current\")"
  print "  else"
  print "    [[ $current == -* || -z $commands ]] && commands=$flags"
  print "    mapfile -t COMPREPLY < <(compgen -W \"$commands\" -- \"$current\")"
  print "  fi"
  print "}"
  print "complete -F _" program " " names
}
