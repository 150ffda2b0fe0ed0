# shellcheck shell=bash
# Two ways to get Debian's packages, for the other scripts to source.

# install_packages PACKAGE...: into the system, as root or through sudo.
install_packages() {
  local as_root=()
  [ "$EUID" = 0 ] || as_root=(sudo)
  echo "Installing Debian's $*" >&2
  # While this policy is in place, packages start no daemons.
  # shellcheck disable=SC2016
  "${as_root[@]}" bash -euc '
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
      trap "rm -f $policy" EXIT
      printf "#!/bin/sh\nexit 101\n" >$policy
      chmod +x $policy
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
  ' - "$@"
}

can_install_packages() {
  command -v apt-get >/dev/null && { [ "$EUID" = 0 ] || command -v sudo >/dev/null; }
}

# unpack_packages FOLDER PACKAGE...: their files, and those of the dependencies that this machine lacks.
# It needs no root and changes nothing outside FOLDER.
unpack_packages() (
  mkdir -p "$1"/apt/{lists/partial,archives/partial}
  cd "$1/apt" || exit
  shift
  apt=(apt-get -o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" -qq update
  # The C library works only with the machine's own loader.
  "${apt[@]}" --simulate --no-install-recommends install "$@" |
    awk '$1 == "Inst" && $2 !~ /^libc(6|-)/ { print $2 }' |
    xargs "${apt[@]}" -qq download "$@"
  for package in *.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --no-same-owner --directory ..
  done
  cd .. && rm -r apt
)
