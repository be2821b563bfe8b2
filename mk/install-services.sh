#!/usr/bin/env bash
# Install the Debian packages of the integration tests, starting no service now or at boot.
set -euo pipefail

if [ "$(id -u)" != 0 ]; then
    echo "The integration tests make network namespaces, so they need root." >&2
    exit 1
fi

missing=()
for package in iproute2 munge nftables openssh-client openssh-server slurm-client slurmctld slurmd; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' $package 2>/dev/null)" = installed ] || missing+=($package)
done
[ ${#missing[@]} != 0 ] || exit 0

# Debian's packages ask this script before they start anything.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"

for package in "${missing[@]}"; do
    case $package in
    munge | slurmctld | slurmd | openssh-server)
        if command -v systemctl >/dev/null; then
            systemctl --quiet disable "${package/openssh-server/ssh}"
        fi
        ;;
    esac
done
