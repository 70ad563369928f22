"""A key provider for AWS KMS, so that no key is ever in your configuration.

Usage:

    await aiotensor.save(model, url, key=KmsProvider("alias/weights"))
"""

import asyncio

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError

import aiotensor


class KmsProvider:
    """Encrypts and decrypts a checkpoint's data key with the KMS key `key_id`.

    A key provider is any object with the async methods `wrap` and `unwrap`.
    """

    def __init__(self, key_id, **client_options):
        self._key_id = key_id
        self._kms = botocore.session.Session().create_client("kms", **client_options)

    async def wrap(self, key):
        return (await self._call(self._kms.encrypt, Plaintext=key))["CiphertextBlob"]

    async def unwrap(self, wrapped):
        return (await self._call(self._kms.decrypt, CiphertextBlob=wrapped))["Plaintext"]

    async def _call(self, operation, **arguments):
        """Run a blocking KMS call in a thread, and translate its errors into aiotensor's."""
        try:
            return await asyncio.to_thread(operation, KeyId=self._key_id, **arguments)
        except ClientError as error:
            code = error.response["Error"]["Code"]
            if code in ("IncorrectKeyException", "InvalidCiphertextException"):
                # On this error, aiotensor tries the checkpoint's next wrapped key.
                raise aiotensor.WrongKeyError(code) from None
            raise aiotensor.AccessError(f"KMS answered {code}") from None
        except BotoCoreError as error:
            raise aiotensor.TransportError("KMS is out of reach") from error

    def close(self):
        self._kms.close()
