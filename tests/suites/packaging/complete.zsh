# complete.zsh FUNCTION_DIR LINE: types the line and a tab into an interactive zsh, and prints what the line becomes.
zmodload zsh/zpty
zpty shell TERM=dumb zsh -fi
zpty -w shell "fpath=($1 \$fpath); autoload -U compinit; compinit -uD"
zpty -w shell 'show() { print -r "<""line>$BUFFER<""end>" }; zle -N show; bindkey "^X^X" show; print "re""ady"'
zpty -r shell output '*ready*'
zpty -wn shell "$2"$'\t\C-x\C-x'
zpty -r shell output '*<end>*'
zpty -d shell
print -r -- "${${output##*<line>}%<end>*}"
