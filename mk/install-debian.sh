#!/usr/bin/env bash
# Install the Debian packages that the tests need, starting no service now or at boot.
set -euo pipefail

tools=(chromium curl g++ git iproute2 jq make nftables openssh-client slurm-client)
services=(munge openssh-server slurmctld slurmd)

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "The integration tests need root on Debian, to install services and make namespaces." >&2
    exit 1
fi

missing=()
for package in "${tools[@]}" "${services[@]}"; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null || true)
    [ "$status" = installed ] || missing+=("$package")
done
[ ${#missing[@]} != 0 ] || exit 0

# Debian's packages ask this script before they start anything.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi

echo "Installing ${missing[*]}"
apt=(apt-get -qq --option Acquire::Retries=3 --option DPkg::Lock::Timeout=600)
"${apt[@]}" update
DEBIAN_FRONTEND=noninteractive "${apt[@]}" install --no-install-recommends "${missing[@]}" >/dev/null

for package in "${missing[@]}"; do
    if [[ " ${services[*]} " == *" $package "* ]] && command -v systemctl >/dev/null; then
        systemctl --quiet disable "${package/openssh-server/ssh}"
    fi
done
