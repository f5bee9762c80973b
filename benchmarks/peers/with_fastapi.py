import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from session import PORT, ROW_SHAPE, open_model

Tensor = list[float]
for _ in ROW_SHAPE:
    Tensor = list[Tensor]


class Request(BaseModel):
    inputs: dict[str, Tensor]


app, run = FastAPI(), open_model()


@app.post("/infer")
async def infer(request: Request):
    return {"outputs": {"y": {"data": run(np.array(request.inputs["x"], np.float32)).tolist()}}}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(PORT), log_level="error")
