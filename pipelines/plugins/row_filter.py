"""Drops the rows that have few supervised tokens, and counts them in metrics.jsonl."""

import dflash_plugin


class RowFilter(dflash_plugin.Node):
    state = 0

    def process(self, item: dflash_plugin.Item) -> dflash_plugin.Item:
        kept = [row for row in item.rows if sum(row.loss_mask) >= self.params["least_supervised"]]
        self.state += len(item.rows) - len(kept)
        return dflash_plugin.Item(kept)

    def mark(self) -> dict[str, int]:
        return {"dropped": self.state}


dflash_plugin.run(RowFilter)
