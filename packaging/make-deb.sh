#!/bin/sh
# Turns ROOT, which holds an installation under usr/, into a Debian package in the folder OUT.
set -eu
root=$(cd "$1" && pwd) out=$(cd "$2" && pwd) version=$3
scripts=$(cd "$(dirname "$0")/debian" && pwd)
maintainer="${DEBFULLNAME:-Unnamed builder} <${DEBEMAIL:-nobody@lathe.invalid}>"
architecture=$(dpkg --print-architecture)
umask 022
cd "$root"

documents=usr/share/doc/lathe
[ -e $documents/copyright ] ||
    echo "The sources of lathe state no licence and name no copyright holder." >$documents/copyright
cat >$documents/changelog <<END
lathe ($version) unstable; urgency=medium

  * Built by "make package".

 -- $maintainer  $(date -R ${SOURCE_DATE_EPOCH:+-d "@$SOURCE_DATE_EPOCH"})
END
gzip -9n $documents/changelog usr/share/man/man1/lathe.1

mkdir DEBIAN
cp "$scripts"/* DEBIAN
library=$(readlink usr/lib/liblathe.so)
echo "liblathe ${library##*.} lathe (>= $version)" >DEBIAN/shlibs
find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums

# dpkg-shlibdeps wants a source package around it. Libraries that no package owns, such as a GPU
# toolkit's, only leave a plug-in unusable when they are missing.
mkdir debian
: >debian/control
depends=$(find "$root/usr/bin" "$root/usr/lib" -type f \( -name lathe -o -name '*.so*' \) \
    -exec dpkg-shlibdeps -O --warnings=0 --ignore-missing-info -xlathe {} +)
rm -r debian

cat >DEBIAN/control <<END
Package: lathe
Version: $version
Architecture: $architecture
Maintainer: $maintainer
Installed-Size: $(du -sk usr | cut -f 1)
Depends: ${depends#shlibs:Depends=}
Recommends: ca-certificates
Section: science
Priority: optional
Description: command, server and C library that run large language models
 lathe loads model files as they are published, and serves many users from one
 copy of the weights to OpenAI, Ollama and Anthropic clients and to its own
 chat page.
END
chmod -R u+w,go-w,a+rX .
dpkg-deb --root-owner-group -Zxz -z1 --build . "$out/lathe_${version}_$architecture.deb" >/dev/null
echo "$2/lathe_${version}_$architecture.deb"
