"""Reading what wandb writes in offline mode."""

import json


def wandb_records(folder):
    """What each offline attempt wrote: blocks of 32 KiB, with records that each have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    attempts = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, pieces, found = file.read_bytes(), 7, b"", {"history": []}
        while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) < len(content):
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # whole, or the last piece
                record, pieces = Record.FromString(pieces), b""
                if record.HasField("run"):
                    config = {item.key: json.loads(item.value_json) for item in record.run.config.update}
                    found |= {"id": record.run.run_id, "group": record.run.run_group, "config": config}
                elif record.HasField("history"):
                    items = record.history.item
                    found["history"].append(
                        {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}
                    )
                elif record.HasField("exit"):
                    found["exit"] = record.exit.exit_code
        attempts.append(found)
    return attempts
