"""The tokenizers of the engines that are loaded, each read at its first use."""

import asyncio
from dataclasses import dataclass

from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.catalog.blob_store import BlobStore, checked_path
from enginesmith.catalog.records import Blob
from enginesmith.core.signature import Signature
from enginesmith.tasks.text.serve.batches import TokenBatcher
from enginesmith.tasks.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Loaded:
    file: Blob
    tokenizer: Tokenizer
    # It holds its signature, whose id therefore stays its own.
    batcher: TokenBatcher


class Tokenizers:
    def __init__(self, store: BlobStore, link: SupervisorClient) -> None:
        self._store, self._link = store, link
        # By the signature's id, as one cannot be hashed.
        self._loaded: dict[int, _Loaded] = {}
        self._loading = asyncio.Lock()

    async def of(self, signature: Signature) -> tuple[Tokenizer, TokenBatcher]:
        loaded = self._loaded.get(id(signature)) or await self._load(signature)
        return loaded.tokenizer, loaded.batcher

    async def _load(self, signature: Signature) -> _Loaded:
        assert signature.text is not None
        file = Blob(signature.text.tokenizer_sha256, signature.text.tokenizer_bytes)
        async with self._loading:
            same = (one.tokenizer for one in self._loaded.values() if one.file == file)
            tokenizer = next(same, None) or await asyncio.to_thread(self._read, file)
            loaded = _Loaded(file, tokenizer, TokenBatcher(signature, tokenizer.pad_id))
            in_use = {id(endpoint.signature) for endpoint in self._link.endpoints.values()}
            self._loaded = {key: one for key, one in self._loaded.items() if key in in_use}
            return self._loaded.setdefault(id(signature), loaded)

    def _read(self, file: Blob) -> Tokenizer:
        return Tokenizer(checked_path(self._store, file))
