# ./dev package.
# shellcheck shell=bash source=scripts/common.sh disable=SC2154  # common.sh sets root

# stage_package DIR: the package's files, in the places that Debian has for them.
stage_package() {
  local stage=$1
  # Naming the default component spares install_manifest.txt, which is root's after `sudo cmake --install`.
  DESTDIR=$stage cmake --install "$root/build/release" --component Unspecified --prefix /usr --strip >/dev/null
  install -D -m 0644 "$root/config/statecache.toml" "$stage/etc/statecache/statecache.toml"
  mv "$stage/usr/share/zsh/site-functions" "$stage/usr/share/zsh/vendor-completions"
  find "$stage/usr/share/man" -type f -exec gzip -9n {} +
  chmod -R u=rwX,go=rX "$stage"
}

# needed_libraries DIR: the packages that the staged programs and library load, with their versions.
needed_libraries() (
  # dpkg-shlibdeps expects to be in a source package.
  cd "$(dirname "$1")" && mkdir -p debian && touch debian/control || exit
  find "$1/usr" -type f \( -name 'libstatecache.so.*' -o -path '*/bin/*' ! -name statecachectl \) \
    -exec dpkg-shlibdeps -O {} + | sed 's/^shlibs:Depends=//'
)

# Builds the .deb into build/package, and prints its path.
build_package() (
  command -v dpkg-deb >/dev/null || refuse "a .deb is built on Debian or Ubuntu; elsewhere, use cmake --install"
  install_packages dpkg-dev
  build release installable
  umask 022
  local out=$root/build/package version architecture libraries maintainer
  local stage=$out/work/statecache
  rm -rf "$out"
  stage_package "$stage"
  mkdir "$stage/DEBIAN"

  version=$("$stage/usr/bin/statecached" --version)
  version=${version##* }
  architecture=$(dpkg --print-architecture)
  libraries=$(needed_libraries "$stage")
  maintainer="${DEBFULLNAME:-Local build} <${DEBEMAIL:-root@localhost}>"
  local control
  control=$(<"$root/packaging/debian/control")
  control=${control/@version@/"$version"}
  control=${control/@architecture@/"$architecture"}
  control=${control/@maintainer@/"$maintainer"}
  control=${control/@libraries@/"$libraries"}
  control=${control/@size@/$(du -sk "$stage" | cut -f 1)}

  echo "$control" >"$stage/DEBIAN/control"
  install -m 0644 "$root"/packaging/debian/{conffiles,triggers} "$stage/DEBIAN"
  install -m 0755 "$root"/packaging/debian/{postinst,prerm,postrm} "$stage/DEBIAN"
  (cd "$stage" && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)

  local package=$out/statecache_${version}_$architecture.deb
  dpkg-deb --root-owner-group --build "$stage" "$package" >/dev/null
  rm -rf "$out/work"
  echo "$package"
)
