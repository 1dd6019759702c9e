# shellcheck shell=bash
# What the scripts share: installing missing tools, and the one way to call cargo.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
case "${CARGO_TARGET_DIR:-/}" in /*) ;; *) export CARGO_TARGET_DIR="$PWD/$CARGO_TARGET_DIR" ;; esac

say() { echo "==> $*" >&2; }
fail() { echo "error: $*" >&2; exit 1; }
found() { command -v "$1" >/dev/null; }

has() {
  case $1 in
    libclang)
      [ -n "${LIBCLANG_PATH:-}" ] || [ "$(uname)" = Darwin ] ||
        compgen -G '/usr/lib/llvm-*/lib/libclang.so' >/dev/null || compgen -G '/usr/lib*/libclang.so' >/dev/null
      ;;
    python) python3 -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ;;
    c++) found "${CXX:-c++}" ;;
    *) found "$1" ;;
  esac
}

package() {
  case $1/$2 in
    apt-get/c++) echo g++ ;;
    dnf/c++) echo gcc-c++ ;;
    pacman/c++ | brew/c++) echo gcc ;;
    apt-get/libclang) echo libclang-dev ;;
    dnf/libclang) echo clang-devel ;;
    pacman/libclang) echo clang ;;
    brew/libclang) echo llvm ;;
    apt-get/python) echo python3-venv ;;
    dnf/python) echo python3 ;;
    dnf/redis-server | pacman/redis-server | brew/redis-server) echo redis ;;
    *) echo "$2" ;;
  esac
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the named tools that are missing.
need() {
  local manager tool packages=()
  for manager in apt-get dnf pacman brew none; do found "$manager" && break; done
  for tool; do has "$tool" || packages+=("$(package "$manager" "$tool")"); done
  [ ${#packages[@]} != 0 ] || return 0
  [ "$manager" != none ] || fail "install ${packages[*]}, then run this again"
  say "Installing ${packages[*]} with $manager"
  case $manager in
    apt-get) as_root apt-get update -qq; as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy "${packages[@]}" ;;
    dnf) as_root dnf install -y "${packages[@]}" ;;
    pacman) as_root pacman -S --needed --noconfirm "${packages[@]}" ;;
    brew) brew install "${packages[@]}" ;;
  esac >&2 || fail "could not install ${packages[*]}; install them, then run this again"
  for tool; do has "$tool" || fail "$tool is still missing or too old"; done
}

# cargo itself reports a Rust that is too old, and names the version that it needs.
need_build_tools() {
  found cargo || fail "Rust is not installed; get it from https://rustup.rs, then run this again"
  need c++ make cmake libclang
}

# Any other choice of packages or features would compile llama.cpp again. It runs in the checkout,
# whose cargo settings build for this CPU.
workspace() {
  (cd "$root" && cargo "$1" --locked --workspace ${ANTIPHON_FEATURES:+--features "$ANTIPHON_FEATURES"} "${@:2}")
}

# Builds, and prints the binary's path, wherever cargo is set to put it.
build() {
  say "Building; the first time takes several minutes"
  workspace build --message-format json-render-diagnostics "$@" |
    sed -n 's|.*"executable":"\([^"]*/antiphon\)".*|\1|p'
}
