"""What EC2 offers a pool, and at what price. Every call here blocks."""

from __future__ import annotations

import datetime
import functools
import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from .base import BootFailed, Offer
from .config import MICRO, Ec2Pool

log = logging.getLogger(__name__)

MINIMUM_BILLED_S = 60.0
SHUTDOWN_S = 120.0  # a late renewal, the drain, and the operating system's own shutdown
SPOT_HEADROOM = 2  # how far a spot price may rise before the node is given up
HOURS_A_MONTH = 28 * 24  # the shortest, in which an hour of disk costs most
LIST_PRICES_KEEP_S = 3600.0
PRICING_REGION = "us-east-1"


class Market:
    def __init__(self, pool: Ec2Pool, client: Callable[[str, str], Any]) -> None:
        self._pool = pool
        self._client = client
        self._list_prices: dict[str, tuple[float, int | None]] = {}

    def offers(self) -> list[Offer]:
        spot = {} if self._pool.market == "on-demand" else self._spot_prices()
        offers = []
        for kind, zone in self._places:
            listed = self._on_demand_price(kind)
            if (price := spot.get((kind, zone))) is not None:
                most = min(SPOT_HEADROOM * price, listed or math.inf, self._ceiling)
                offers.append(self._offer(kind, zone, True, price, max(price, int(most))))
            if listed is not None and self._pool.market != "spot":
                offers.append(self._offer(kind, zone, False, listed, listed))
        return [offer for offer in offers if offer.price <= self._ceiling]

    @functools.cached_property
    def types(self) -> dict[str, Any]:
        names = list(dict.fromkeys(self._pool.instance_types))
        found = self.search("describe_instance_types", "InstanceTypes[]", InstanceTypes=names)
        return {each["InstanceType"]: each for each in found}

    @functools.cached_property
    def subnets(self) -> dict[str, str]:
        """By zone. Empty for the default network."""
        ids = list(self._pool.subnets)
        found = self.search("describe_subnets", "Subnets[]", SubnetIds=ids) if ids else ()
        return {each["AvailabilityZone"]: each["SubnetId"] for each in found}

    @functools.cached_property
    def disks(self) -> dict[str, int]:
        """The image's volumes: GiB by device."""
        pool = self._pool
        image = next(self.search("describe_images", "Images[]", ImageIds=[pool.image]), None)
        if image is None:
            raise BootFailed(f"Pool {pool.name!r}: there is no {pool.image} in {pool.region}.")
        volumes = (each for each in image["BlockDeviceMappings"] if "Ebs" in each)
        sizes = {each["DeviceName"]: each["Ebs"]["VolumeSize"] for each in volumes}
        if pool.disk is not None:
            sizes[image["RootDeviceName"]] = math.ceil(pool.disk / 2**30)
        return sizes

    def search(self, operation: str, path: str, **arguments: object) -> Iterator[Any]:
        paginator = self._client("ec2", self._pool.region).get_paginator(operation)
        return filter(None, paginator.paginate(**arguments).search(path))

    @property
    def _ceiling(self) -> float:
        return math.inf if self._pool.price is None else self._pool.price

    @functools.cached_property
    def _places(self) -> list[tuple[str, str]]:
        found = self.search(
            "describe_instance_type_offerings",
            "InstanceTypeOfferings[]",
            LocationType="availability-zone",
            Filters=[{"Name": "instance-type", "Values": list(self.types)}],
        )
        places = sorted((each["InstanceType"], each["Location"]) for each in found)
        places = [(kind, zone) for kind, zone in places if not self.subnets or zone in self.subnets]
        if not places:
            where = ", ".join(self.subnets) or self._pool.region
            raise BootFailed(f"Pool {self._pool.name!r}: {where} has none of its instance types.")
        return places

    def _offer(self, kind: str, zone: str, spot: bool, price: int, max_price: int) -> Offer:
        pool, described = self._pool, self.types[kind]
        cards = described.get("GpuInfo", {}).get("Gpus", ())
        gpus = sum(card["Count"] for card in cards if card["Manufacturer"] == "NVIDIA")
        return Offer(
            pool=pool.name,
            machine=kind,
            cpus=pool.cpus or described["VCpuInfo"]["DefaultVCpus"],
            gpus=min(gpus, pool.gpus or gpus),
            price=price,
            max_price=max_price,
            zone=zone,
            spot=spot,
            disk_price=math.ceil(sum(self.disks.values()) * pool.disk_price / HOURS_A_MONTH),
            minimum_s=MINIMUM_BILLED_S,
            shutdown_s=SHUTDOWN_S,
        )

    def _spot_prices(self) -> dict[tuple[str, str], int]:
        history = self.search(
            "describe_spot_price_history",
            "SpotPriceHistory[]",
            InstanceTypes=list(self.types),
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.datetime.now(datetime.UTC),
        )
        return {
            (each["InstanceType"], each["AvailabilityZone"]): _micro(each["SpotPrice"])
            for each in sorted(history, key=lambda each: each["Timestamp"])
        }

    def _on_demand_price(self, kind: str) -> int | None:
        if kind in self._pool.on_demand_prices:
            return self._pool.on_demand_prices[kind]
        if self._pool.market == "spot":
            return None
        if time.monotonic() > self._list_prices.get(kind, (-math.inf, None))[0]:
            self._list_prices[kind] = time.monotonic() + LIST_PRICES_KEEP_S, self._look_up(kind)
        return self._list_prices[kind][1]

    def _look_up(self, kind: str) -> int | None:
        try:
            if prices := [price for price in self._list(kind) if price]:
                return max(prices)
            why = "AWS lists none"
        except (BotoCoreError, ClientError) as error:
            why = str(error)
        trouble = (
            f"Pool {self._pool.name!r} has no on-demand price for {kind}: {why}. "
            "Allow pricing:GetProducts, or give it in `on_demand_prices`."
        )
        if self._pool.market == "on-demand":
            raise BootFailed(trouble)
        log.warning("%s Until then it is rented as spot only.", trouble)
        return None

    def _list(self, kind: str) -> Iterator[int]:
        wanted = {
            "instanceType": kind,
            "regionCode": self._pool.region,
            "operation": "RunInstances",  # plain Linux, with no licence
            "tenancy": "Shared",
            "capacitystatus": "Used",
        }
        reply = self._client("pricing", PRICING_REGION).get_products(
            ServiceCode="AmazonEC2",
            Filters=[{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in wanted.items()],
        )
        for product in reply["PriceList"]:
            for term in json.loads(product)["terms"].get("OnDemand", {}).values():
                for dimension in term["priceDimensions"].values():
                    yield _micro(dimension["pricePerUnit"].get("USD", "0"))


def _micro(dollars: str) -> int:
    return math.ceil(Decimal(dollars) * MICRO)
